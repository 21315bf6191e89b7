"""A byte-level tokenizer for the tiny checkpoints."""

import itertools
import string

from engines import VOCAB

CHAT = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}reply:"


def tokenizer(*extra):
    """Tokens 0 and 1 begin and end a text, and the special tokens `extra` follow them."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    special = ["<s>", "</s>", *extra]
    single = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = list(itertools.product(string.ascii_lowercase, repeat=2))[: VOCAB - len(single)]
    words = single + ["".join(pair) for pair in pairs]
    core = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, pairs))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHAT
    )
