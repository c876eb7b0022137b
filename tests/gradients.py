"""Holds a way of computing losses against the stock model, on any device."""

import random

import tiny
import torch
from peft import LoraConfig, get_peft_model

from tunegate.config.training import Train
from tunegate.data.examples import Example
from tunegate.methods.chat.objectives import NextToken, TokenizedRecord
from tunegate.models.base import Base
from tunegate.models.hardware import CPU
from tunegate.models.loading import load_base


def batch(scale=1):
    """Examples longer than the sliding window that share prompts and answers, repeat, and extend one another."""
    draw = random.Random(0)

    def part(count, trained):
        return [(draw.randrange(250), trained) for _ in range(count * scale)]

    system, question, answer = part(9, False), part(5, False), part(4, True)
    paths = [
        system + question + answer,
        system + question + answer,
        system + question + answer[:2] + part(9, True),
        system + question + answer + part(3, False) + part(2, True) + part(2, False),
        system + question + [(token, False) for token, _ in answer] + part(1, True),
        system + part(11, False) + part(1, True),
        part(1, False) + part(14, True),
    ]
    return [Example(*map(list, zip(*path, strict=True))) for path in paths]


def load(folder, architecture, quantization="none", device=CPU, **changes):
    tiny.save_model(folder, architecture, initializer_range=0.15, **changes)
    base = load_base(Base(id=str(folder), revision="", quantization=quantization, trust_remote_code=False), device)
    for name, weight in base.named_parameters():  # they start at 1 and 0, where leaving them out would not show
        if "norm" in name or "bias" in name:
            weight.data += 0.2 * torch.randn_like(weight)
        elif "A_log" in name:  # or a recurrent state would be forgotten within a few tokens
            weight.data -= 4
    return base


def adapted(base):
    """With a random adapter. A new one has zeros in it, which would leave half of the gradients at zero."""
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(target_modules="all-linear", r=4, task_type="CAUSAL_LM"))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    return model.train()


def gradient(model):
    found = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])
    model.zero_grad()
    return found


def one_by_one(model, examples):
    """The reference: the stock model with its own loss, and none of tunegate's code."""
    count, total = sum(sum(example.trained) for example in examples), 0
    for example in examples:
        tokens = torch.tensor([example.tokens], device=model.device)
        labels = tokens.masked_fill(~torch.tensor([example.trained], device=model.device), -100)
        loss = model(input_ids=tokens, labels=labels).loss * sum(example.trained) / count
        loss.backward()
        total += loss.item()
    return total, gradient(model)


def backward(objective, records):
    """Returns the loss."""
    total = 0.0
    for loss in objective.losses(records):
        loss.backward()
        total += loss.item()
    return total


def error_of(model, losses, scale=1):
    expected_loss, expected = one_by_one(model, batch(scale))
    loss = backward(NextToken(model, losses, Train()), [TokenizedRecord(0, batch(scale))])
    return max(abs(loss / expected_loss - 1), ((gradient(model) - expected).norm() / expected.norm()).item())
