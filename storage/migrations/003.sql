-- Format 3: contexts, the sentences of long answers, and servers' replies.

ALTER TABLE stored_predictions ADD COLUMN context VARCHAR;
ALTER TABLE stored_predictions ADD COLUMN spans JSON;

ALTER TABLE stored_tokens ADD COLUMN start_char INTEGER;
ALTER TABLE stored_tokens ADD COLUMN end_char INTEGER;
ALTER TABLE stored_tokens ADD COLUMN cross_entropy_without_context FLOAT;
ALTER TABLE stored_tokens ADD COLUMN context_kl FLOAT;

CREATE TABLE stored_sentences (
    run_id VARCHAR, example_id BIGINT, sentence INTEGER, start_char INTEGER, end_char INTEGER,
    text VARCHAR, correct BOOLEAN, first_position INTEGER, n_tokens INTEGER, evidence VARCHAR,
    evidence_start_char INTEGER, evidence_end_char INTEGER, non_entailment FLOAT
);

CREATE TABLE stored_sentence_attention (
    run_id VARCHAR, example_id BIGINT, sentence INTEGER, shares USMALLINT[]
);

CREATE TABLE stored_sentence_states (
    run_id VARCHAR, example_id BIGINT, sentence INTEGER, layer INTEGER, state USMALLINT[]
);

CREATE TABLE stored_sentence_scores (
    run_id VARCHAR, example_id BIGINT, sentence INTEGER, signal VARCHAR, value DOUBLE
);

CREATE TABLE stored_sentence_metrics (
    run_id VARCHAR, signal VARCHAR, layer INTEGER, auc DOUBLE, auc_low DOUBLE, auc_high DOUBLE,
    auprc DOUBLE, aurc DOUBLE, brier DOUBLE, n_correct BIGINT, n_wrong BIGINT, prr DOUBLE,
    ece DOUBLE, cost DOUBLE
);

CREATE TABLE stored_sentence_detections (
    run_id VARCHAR, example_id BIGINT, sentence INTEGER, error_probability DOUBLE, flagged BOOLEAN
);

CREATE TABLE stored_slices (
    run_id VARCHAR, by_column VARCHAR, scope VARCHAR, value VARCHAR, signal VARCHAR, auc DOUBLE,
    auc_low DOUBLE, auc_high DOUBLE, n_correct BIGINT, n_wrong BIGINT, explained BOOLEAN
);

CREATE TABLE stored_replies (
    request_hash VARCHAR, server VARCHAR, model VARCHAR, text VARCHAR, finish_reason VARCHAR
);
