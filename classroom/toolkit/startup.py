"""The one call in a chapter's first cell."""

import logging

import torch

from .style import apply_style


def start_chapter() -> None:
    """Set the plot style, seed torch, print tensors briefly and quieten the Hub."""
    from huggingface_hub.utils.tqdm import disable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    apply_style()
    torch.manual_seed(0)
    torch.set_printoptions(precision=3, sci_mode=False, linewidth=100)
    disable_progress_bars()
    disable_progress_bar()
    logging.getLogger("huggingface_hub.utils._http").addFilter(_is_not_login_advice)


def _is_not_login_advice(record: logging.LogRecord) -> bool:
    # The Hub advises every anonymous visitor to log in. All other warnings still show.
    return "unauthenticated requests" not in record.getMessage()
