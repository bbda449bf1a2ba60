"""A BERT or RoBERTa encoder with a linear head."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import AutoConfig, AutoModel
from transformers.utils import logging

from mmsub._util.errors import MmsubError
from mmsub.models.text.pretrained import check_architecture
from mmsub.networks.torch.layers import skipping_initialisation


class RecordEncoder(nn.Module):
    """With no `folder`, the encoder's weights are left to be filled in."""

    def __init__(self, config: Mapping[str, Any], classes: int, *, folder: Path | None) -> None:
        super().__init__()
        check_architecture(config)
        # Other text in a config can name code to download.
        plain = {k: v for k, v in config.items() if isinstance(v, int | float) or k == "hidden_act"}
        settings = AutoConfig.for_model(config["model_type"], **plain)
        options = {"add_pooling_layer": False, "trust_remote_code": False, "dtype": "float32"}
        if folder is None:
            with skipping_initialisation(True):
                self.encoder = AutoModel.from_config(settings, **options)
        else:
            logging.set_verbosity_error()
            logging.disable_progress_bar()
            self.encoder, loading = AutoModel.from_pretrained(
                folder, config=settings, use_safetensors=True, output_loading_info=True, **options
            )
            if loading["missing_keys"]:
                raise MmsubError(f"{folder} lacks some of the encoder's weights. Copy it again.")
        # A change in a rare word's row would show that some patient's record has that word.
        self.encoder.embeddings.register_forward_hook(lambda _layer, _tokens, rows: rows.detach())
        self.head = nn.Linear(settings.hidden_size, classes)

    def represent(self, tokens: Tensor, real: Tensor) -> Tensor:
        states = self.encoder(input_ids=tokens, attention_mask=real).last_hidden_state
        return (states * real[..., None]).sum(dim=1) / real.sum(dim=1, keepdim=True)

    def forward(self, tokens: Tensor, real: Tensor) -> Tensor:
        return self.head(self.represent(tokens, real))
