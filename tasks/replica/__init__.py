"""One model at work: reading, decoding, memory, and answers as rows."""
