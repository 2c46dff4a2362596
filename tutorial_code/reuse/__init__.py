"""Keys and values that outlive a call: `Prefix` and `PromptCache`, and the checks on them."""
