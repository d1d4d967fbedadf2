-- Format 2: given answers, choices, samples, hidden states, and each example's scores.

ALTER TABLE stored_runs ADD COLUMN grading VARCHAR;

ALTER TABLE stored_predictions ADD COLUMN messages JSON;
ALTER TABLE stored_predictions ADD COLUMN sequence_cross_entropy FLOAT;
ALTER TABLE stored_predictions ADD COLUMN n_tokens INTEGER;
ALTER TABLE stored_predictions ADD COLUMN finish_reason VARCHAR;
ALTER TABLE stored_predictions ADD COLUMN thinking VARCHAR;
ALTER TABLE stored_predictions ADD COLUMN p_true FLOAT;
ALTER TABLE stored_predictions ADD COLUMN p_true_tokens INTEGER;

ALTER TABLE stored_metrics ADD COLUMN prr DOUBLE;
ALTER TABLE stored_metrics ADD COLUMN ece DOUBLE;
ALTER TABLE stored_metrics ADD COLUMN cost DOUBLE;

CREATE TABLE stored_choices (
    run_id VARCHAR, example_id BIGINT, choice INTEGER, text VARCHAR, log_probability FLOAT,
    n_tokens INTEGER, chosen BOOLEAN, expected BOOLEAN, layer_probabilities FLOAT[]
);

CREATE TABLE stored_scores (run_id VARCHAR, example_id BIGINT, signal VARCHAR, value DOUBLE);

CREATE TABLE stored_samples (
    run_id VARCHAR, example_id BIGINT, sample INTEGER, text VARCHAR, sequence_cross_entropy FLOAT,
    n_tokens INTEGER, cluster INTEGER, agrees BOOLEAN, similarity FLOAT
);

-- Vectors hold the bits of 16-bit floats.
CREATE TABLE stored_states (run_id VARCHAR, example_id BIGINT, layer INTEGER, state USMALLINT[]);

CREATE TABLE stored_embeddings (run_id VARCHAR, token_id INTEGER, embedding USMALLINT[]);
