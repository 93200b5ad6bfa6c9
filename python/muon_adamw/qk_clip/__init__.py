"""QK-Clip (Kimi K2): keeps attention logits under a threshold by rescaling query and key rows."""

from .clip import QKClip
from .layout import HeadRows, QKLayout
from .recording import record_logits

__all__ = ["HeadRows", "QKClip", "QKLayout", "record_logits"]
