"""Filters the warnings that other libraries print about their own code, which a user cannot act on."""

import logging
import warnings

# diffusers imports torchao if it is installed, at every precision. By logger: a part of the message.
_TORCHAO_IMPORT_MESSAGES = {
    "torch.utils._pytree": "Calling register_constant() on Enum subclasses is deprecated",
    "diffusers.quantizers.torchao.torchao_quantizer": "Unable to import `torchao` Tensor objects",
}


def filter_library_warnings() -> None:
    """Call this before importing diffusers. Other messages of the same loggers still appear."""
    for logger_name, text in _TORCHAO_IMPORT_MESSAGES.items():
        logging.getLogger(logger_name).addFilter(lambda record, text=text: text not in record.getMessage())  # type: ignore[misc]
    # diffusers' audio VAE uses this deprecated function.
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.nn.utils.weight_norm")
