"""Rules for which token may come next: logits processors, constraints and beam search."""
