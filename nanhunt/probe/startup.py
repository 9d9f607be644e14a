"""The probe's first step in a Python process. It imports no torch: it waits for the script's."""

import os
from pathlib import Path
from types import ModuleType

from nanhunt.boot.import_hooks import after_import
from nanhunt.probe import gc_tuning
from nanhunt.probe.faults import warn_stopped
from nanhunt.probe.options import received
from nanhunt.probe.process import file_notes, initial_rng, naming
from nanhunt.runs.run import Run


def start() -> None:
    options = received()
    if options is None:
        return
    # Forked children are loader workers and helper pools, which do not record.
    pid = os.getpid()
    run = Run(Path(options.run))
    if options.protected:
        gc_tuning.begin()
    name, fault = "unnamed", None
    try:
        name = naming.claim_name(options)
        naming.number_children(name)
        if not options.driver:
            file_notes.install(run, options)
        initial_rng.install(run.starts / f"{name}.jsonl", options)
    except Exception as error:
        fault = error
        # A guard needs no disk.
        if not options.guard or options.driver:
            warn_stopped(error)
            return

    def attach(_torch: ModuleType) -> None:
        if os.getpid() != pid:
            return
        try:
            from nanhunt.probe.attach import attach

            attach(run.track(name), options, fault)
        except Exception as error:
            warn_stopped(error)

    after_import("torch", attach)
