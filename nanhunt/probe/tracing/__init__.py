"""The op tracer: where non-finite values are born, and which birth did the harm."""
