"""Judge a release as the successor of its base model: what has it lost?"""
