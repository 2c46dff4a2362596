"""A checkpoint's files, in a folder or on the Hub, and its weights, read one tensor at a time."""

import json
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from .configs import check_fields

_CONFIGS = ("config.json", "adapter_config.json")  # a model's, and an adapter's
# Older checkpoints store these beside the weights, though they are only masks and tables.
_NOT_WEIGHTS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")
# What a tensor's name gains if the model is saved inside DataParallel or torch.compile.
WRAPPER_NAMES = r"^(?:_orig_mod\.|module\.)+|_orig_mod\."


class Checkpoint:
    """Gives its files by name, and fetches each from the Hub when it is first asked for."""

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None = None) -> None:
        name = os.fspath(name_or_folder)
        folder = Path(name).expanduser()
        self._folder = folder if folder.is_dir() else None
        is_path = not isinstance(name_or_folder, str) or folder.is_absolute() or name[:1] in ".~"
        if is_path and self._folder is None:
            raise FileNotFoundError(f"there is no model folder at {name!r}")
        if revision is not None and self._folder is not None:
            raise ValueError(f"revision={revision!r} is for the Hub, but {name!r} is a folder")
        self.name, self.revision = os.fspath(self._folder or name), revision
        self.offline = self._folder is None and _is_offline(name, revision)
        # For transformers' `from_pretrained`, which finds the files that it needs.
        self.hub_options: dict[str, Any] = {"local_files_only": self.offline}
        self.hub_options |= {} if revision is None else {"revision": revision}
        if not any(map(self.file, _CONFIGS)):
            raise FileNotFoundError(f"{name!r} is not a checkpoint: it has no config.json")

    def file(self, filename: str) -> Path | None:
        """None if the checkpoint has no such file, or if we are offline and it is not cached."""
        from huggingface_hub import errors, hf_hub_download

        if self._folder is not None:
            return path if (path := self._folder / filename).is_file() else None
        try:
            return Path(hf_hub_download(self.name, filename, **self.hub_options))
        except errors.LocalEntryNotFoundError as error:
            if not self.offline and _status(error.__cause__) != 404:  # a mirror's "no such file"
                raise ConnectionError(f"could not fetch {filename} of {self.name!r}") from error
        except errors.EntryNotFoundError:
            pass
        return None

    def may_have_more(self, filename: str) -> bool:
        """Whether the Hub may have this file, though we cannot ask and the cache does not say."""
        from huggingface_hub import try_to_load_from_cache

        known = self.offline and try_to_load_from_cache(self.name, filename, revision=self.revision)
        return known is None

    def fields(self, filename: str) -> dict[str, Any] | None:
        """A JSON file's fields. transformers would skip a damaged one, or fail and not name it."""
        if (path := self.file(filename)) is None:
            return None
        try:
            fields = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from error
        if not isinstance(fields, dict):
            raise ValueError(f"{path} must hold a JSON object, not {fields!r:.40}")
        check_fields(str(path), fields)
        return fields

    def safetensors(self, config: Any) -> list[Path]:
        """The files of weights that transformers would read, unless they are in another format."""
        named = getattr(config, "transformers_weights", None)
        usual = filter(self.file, ("model.safetensors", "model.safetensors.index.json"))
        if (source := named or next(usual, None)) is None:
            return []
        names = [source]
        if source.endswith(".json") and self.file(source):
            files = (self.fields(source) or {}).get("weight_map")
            if not isinstance(files, dict) or set(map(type, files.values())) != {str}:
                raise ValueError(f'{self.file(source)}: "weight_map" must give each tensor a file')
            names = sorted(set(files.values()))
        paths = [self.file(name) for name in names]
        if None in paths:
            where = "is not in the local cache" if self.offline else "is missing"
            raise FileNotFoundError(f"{names[paths.index(None)]} of {self.name!r} {where}")
        return list(filter(None, paths))


def _is_offline(name: str, revision: str | None) -> bool:
    """Ask the Hub once. With no network, each of transformers' requests would retry for long."""
    import huggingface_hub as hub
    from huggingface_hub import constants, errors, utils

    cached = False
    try:
        found = (hub.try_to_load_from_cache(name, file, revision=revision) for file in _CONFIGS)
        cached = any(isinstance(path, str) for path in found)
        patience = 5 if cached else constants.HF_HUB_ETAG_TIMEOUT
        if constants.HF_HUB_OFFLINE:
            raise errors.OfflineModeIsEnabled("HF_HUB_OFFLINE is set")
        url = hub.hf_hub_url(name, "config.json", revision=revision)
        headers = utils.build_hf_headers()
        utils.hf_raise_for_status(hub.get_session().head(url, headers=headers, timeout=patience))
    except errors.EntryNotFoundError:
        pass
    except Exception as error:  # each release of the Hub's client has network errors of its own
        if cached:
            return True
        if isinstance(error, errors.GatedRepoError):
            message = f"{name!r} is gated: accept its terms on the Hub and log in"
            raise PermissionError(message) from error
        if isinstance(error, errors.RevisionNotFoundError):
            raise FileNotFoundError(f"{name!r} has no revision {revision!r}") from error
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            message = f"{name!r} is neither a folder nor a model on the Hub"
            raise FileNotFoundError(message) from error
        why = f"answered with error {_status(error)}" if _status(error) else "cannot be reached"
        at = "" if revision is None else f" at revision {revision!r}"
        raise ConnectionError(
            f"{name!r} is not a folder and is not in the local cache{at}, and the Hub {why}"
        ) from error
    return False


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


class Weights:
    """A model's tensors, by name without the model's own prefix. Each is read when asked for."""

    def __init__(self, readers: Mapping[str, Callable[[], Tensor]]) -> None:
        self.saved_in_wrapper = any(re.search(WRAPPER_NAMES, key) for key in readers)
        self._readers = {
            re.sub(WRAPPER_NAMES, "", key).removeprefix("model.").removeprefix("transformer."): read
            for key, read in readers.items()
            if not key.endswith(_NOT_WEIGHTS)
        }
        self.unread = set(self._readers)

    @classmethod
    def in_files(cls, paths: list[Path]) -> "Weights":
        from safetensors import SafetensorError, safe_open

        def read(path: Path, key: str) -> Tensor:
            # The file is opened afresh, so that pages already read do not stay in our memory.
            with safe_open(path, "pt") as file:
                return file.get_tensor(key)

        readers: dict[str, Callable[[], Tensor]] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    readers |= {key: partial(read, path, key) for key in list(file.keys())}
            except SafetensorError as error:
                raise ValueError(f"{path} is truncated or damaged: {error}") from error
        return cls(readers)

    @classmethod
    def of(cls, model: nn.Module) -> "Weights":
        return cls({key: tensor.detach for key, tensor in model.state_dict().items()})

    def __len__(self) -> int:
        return len(self._readers)

    def read(self, name: str) -> Tensor:
        self.unread.discard(name)
        return self._readers[name]()
