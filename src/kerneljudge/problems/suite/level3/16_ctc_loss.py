import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    """The connectionist temporal classification loss of each utterance, from logits[frame, utterance, symbol].

    It is -log of the total probability, under softmax(logits), of the paths that give the first lengths[b] labels
    once repeats are merged and blanks (symbol 0) are dropped.
    """

    def forward(self, logits, labels, lengths):
        frames = [len(logits)] * len(labels)
        return functional.ctc_loss(
            logits.log_softmax(-1), labels.long(), frames, lengths.long().tolist(), reduction="none"
        )


frames, utterances, symbols, longest_label = 400, 32, 128, 80
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    batch, longest = jitter(utterances), jitter(longest_label)
    labels = torch.randint(1, symbols, (batch, longest), dtype=torch.int32)
    lengths = torch.randint(longest // 2, longest + 1, (batch,), dtype=torch.int32)
    return [2 * torch.randn(jitter(frames), batch, symbols), labels, lengths]


def get_init_inputs():
    return []
