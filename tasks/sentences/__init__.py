"""Long answers as sentences, and what their words alone say of their context. No model."""
