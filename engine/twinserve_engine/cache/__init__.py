"""KV pages and state slots: who holds them, and the tensors behind them."""
