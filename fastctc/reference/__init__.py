"""The backend in plain PyTorch. It is written to be read, and computes in float64."""

from fastctc.reference.conv import conv_backward as conv_backward
from fastctc.reference.conv import conv_forward as conv_forward
from fastctc.reference.ctc import ctc_columns as ctc_columns
from fastctc.reference.ctc import ctc_forward as ctc_forward
from fastctc.reference.frames import frame_chunk as frame_chunk
from fastctc.reference.frames import rescale as rescale
from fastctc.reference.rows import row_gradient as row_gradient
from fastctc.reference.tokens import token_gradient as token_gradient
from fastctc.reference.tokens import token_loss as token_loss
