"""Run an unchanged script under another tool: peers.py TOOL VERDICT_FILE SCRIPT [ARGUMENT...]

If the tool raises its alarm, VERDICT_FILE gets the line of the script that it points to.
"""

import re
import runpy
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

import torch

ALARMS = {"detect_anomaly": "returned nan values", "DebugUnderflowOverflow": "inf/nan detected"}


def watch_first_model() -> None:
    from transformers.debug_utils import DebugUnderflowOverflow

    def attach(module: torch.nn.Module, _: Any) -> None:
        if next(module.parameters(), None) is not None:
            handle.remove()
            DebugUnderflowOverflow(module)

    handle = torch.nn.modules.module.register_module_forward_pre_hook(attach)


def main() -> None:
    tool, verdict_file, *sys.argv = sys.argv[1:]
    if tool == "detect_anomaly":
        torch.autograd.set_detect_anomaly(True)
    else:
        watch_first_model()
    with warnings.catch_warnings(record=True) as caught:
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except (RuntimeError, ValueError) as error:
            if ALARMS[tool] not in str(error):
                raise
            forward = [str(each.message) for each in caught if "forward call" in str(each.message)]
            # Not the "previous calculation" that anomaly mode appends for a second derivative.
            text = forward[0] if forward else traceback.format_exc()
            lines = re.findall(rf'{re.escape(sys.argv[0])}", line (\d+)', text)
            Path(verdict_file).write_text(lines[-1] if lines else "0")


if __name__ == "__main__":
    main()
