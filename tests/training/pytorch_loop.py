"""A plain fine-tune in PyTorch, to judge the command by."""

import itertools
import json

import numpy as np
import torch
import transformers


def mean_loss(model, documents):
    """Each is its tokens, and which of them are targets."""
    losses = []
    for tokens, trained in documents:
        tokens = torch.tensor(tokens, dtype=torch.long)
        each = torch.nn.functional.cross_entropy(
            model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none"
        )
        losses.append(each[torch.tensor(trained[1:])])
    return torch.cat(losses).mean()


def losses_of(source, rows, batch_size, lines, weight_decay):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    groups = [
        {"params": [x for x in model.parameters() if x.ndim == rank], "weight_decay": decay}
        for rank, decay in ((1, 0.0), (2, weight_decay))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    losses = []
    for line in lines:
        documents = [
            (row.tokens[row.segment_ids == n], row.trained[row.segment_ids == n])
            for row in (read() for read, _ in itertools.islice(rows, batch_size))
            for n in set(row.segment_ids) - {0}
        ]
        loss = mean_loss(model, documents)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = line["learning_rate"]
        optimizer.step()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def held_out_loss(folder, file):
    """It finds the assistant's tokens in its own way: by the lengths of the chat's beginnings."""
    write = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template
    documents = []
    for messages in (json.loads(line)["messages"] for line in file.read_text().splitlines()):
        tokens = write(messages)["input_ids"]
        trained = np.zeros(len(tokens), bool)
        for turn in range(1, len(messages), 2):
            first = len(write(messages[:turn], add_generation_prompt=True)["input_ids"])
            trained[first : len(write(messages[: turn + 1])["input_ids"]) - 1] = True
        documents.append((tokens, trained))
    return mean_loss(transformers.AutoModelForCausalLM.from_pretrained(folder), documents).item()
