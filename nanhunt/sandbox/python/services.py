"""Trackers and hubs, which need a meaningful answer or send from native code."""

import functools
import os
from contextlib import suppress
from typing import Any

from nanhunt.boot.import_hooks import after_import
from nanhunt.sandbox.plan import Rules
from nanhunt.sandbox.python.connections import is_open
from nanhunt.sandbox.python.requests import note_held

_SWITCHES = {
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_START_ONLINE": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # These download from native code, which the gate refuses.
    "HF_HUB_DISABLE_XET": "1",
    "HF_HUB_ENABLE_HF_TRANSFER": "0",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "NEPTUNE_MODE": "debug",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "disabled",
}


def install(rules: Rules) -> None:
    os.environ.update(_SWITCHES)

    # An argument outranks the environment.
    def on_wandb(module: Any) -> None:
        _force(rules, "wandb", module, "init", mode="disabled")

    def on_neptune(module: Any) -> None:
        _force(rules, "neptune", module.Run, "__init__", mode="debug")

    def on_comet(module: Any) -> None:
        _force(rules, "comet", module, "start", online=False)

    after_import("wandb.sdk.wandb_init", on_wandb)
    after_import("neptune.metadata_containers.run", on_neptune)
    after_import("comet_ml", on_comet)
    after_import("mlflow.tracking._tracking_service.utils", functools.partial(_keep_mlflow, rules))
    after_import("huggingface_hub.hf_api", functools.partial(_keep_hub, rules))


def _force(rules: Rules, service: str, owner: Any, name: str, **forced: Any) -> None:
    if (original := getattr(owner, name, None)) is None:
        return

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        note_held(rules, service)
        return original(*args, **kwargs | forced)

    setattr(owner, name, call)


def _keep_mlflow(rules: Rules, module: Any) -> None:
    """A store in the scratch folder stands in for a server or a database."""
    from nanhunt.sandbox.python.answers import Request

    resolve, seen = module._resolve_tracking_uri, set()

    def resolve_locally(tracking_uri: str | None = None) -> str:
        uri = str(resolve(tracking_uri))
        if uri.startswith(("file:", "sqlite:", "/", ".")) or not (
            ":" in uri or uri == "databricks"
        ):
            return uri
        server = Request.of("POST", uri) if uri.startswith("http") else None
        if server and is_open(rules, server.host, server.port):
            return uri
        if uri not in seen:
            seen.add(uri)
            note_held(rules, "mlflow")
        return f"file://{rules.folder}/mlflow"

    module._resolve_tracking_uri = resolve_locally
    # That store knows none of the server's runs.
    for variable in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):
        os.environ.pop(variable, None)


def _keep_hub(rules: Rules, hub: Any) -> None:
    def address(api: Any, repo_id: str, token: Any) -> str:
        owner = "user"
        if "/" not in repo_id:
            with suppress(Exception):
                owner = api.whoami(token)["name"]
        return f"{api.endpoint}/{repo_id if '/' in repo_id else f'{owner}/{repo_id}'}"

    def create_repo(api: Any, repo_id: str, *, token: Any = None, **_: Any) -> Any:
        note_held(rules, "huggingface_hub")
        return hub.RepoUrl(address(api, repo_id, token), endpoint=api.endpoint)

    def commit(api: Any, repo_id: str, *_: Any, **options: Any) -> Any:
        note_held(rules, "huggingface_hub")
        url = f"{address(api, repo_id, options.get('token'))}/commit/{'0' * 40}"
        known = {"_endpoint": api.endpoint} if hasattr(hub.CommitInfo, "_endpoint") else {}
        info = hub.CommitInfo(url, "", "", "0" * 40, **known)
        return api.run_as_future(lambda: info) if options.get("run_as_future") else info

    def upload(*_: Any, **__: Any) -> None:
        note_held(rules, "huggingface_hub")

    stand_ins: dict[str, Any] = {"create_repo": create_repo}
    stand_ins |= dict.fromkeys(["create_commit", "upload_folder"], commit)
    stand_ins |= dict.fromkeys(
        ["preupload_lfs_files", "upload_large_folder", "batch_bucket_files"], upload
    )
    for name, stand_in in stand_ins.items():
        if hasattr(hub.HfApi, name):
            setattr(hub.HfApi, name, stand_in)
            setattr(hub, name, getattr(hub.api, name))
