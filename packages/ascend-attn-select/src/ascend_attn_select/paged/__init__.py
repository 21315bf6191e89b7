"""Decode attention over a paged KV cache: our Triton kernel, and the choice of when to use it."""

from ascend_attn_select.paged.choice import DecodeChoice, choose_decode
from ascend_attn_select.paged.launch import paged_decode
from ascend_attn_select.paged.shape import DecodeShape

__all__ = ["DecodeChoice", "DecodeShape", "choose_decode", "paged_decode"]
