"""Tokens by position: in memory, in a token store or in Megatron's files."""
