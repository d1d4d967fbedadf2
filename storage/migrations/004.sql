-- Format 4.

-- Early exit, and the one-pass scores.
ALTER TABLE stored_layers ADD COLUMN top_probability FLOAT;
ALTER TABLE stored_layers ADD COLUMN expected_rank INTEGER;
ALTER TABLE stored_tokens ADD COLUMN self_certainty FLOAT;
ALTER TABLE stored_predictions ADD COLUMN coe_r FLOAT;
ALTER TABLE stored_predictions ADD COLUMN coe_c FLOAT;
ALTER TABLE stored_predictions ADD COLUMN rauq FLOAT;

-- A run's name.
ALTER TABLE stored_runs ADD COLUMN name VARCHAR;

CREATE TABLE stored_reply_uses (run_id VARCHAR, request_hash VARCHAR);

-- Claims.
ALTER TABLE stored_sentences ADD COLUMN claim VARCHAR;
ALTER TABLE stored_sentences ADD COLUMN contradiction FLOAT;
ALTER TABLE stored_sentences ADD COLUMN claim_probability FLOAT;
