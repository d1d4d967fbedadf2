"""The view `early_exit`: what each rule for leaving the model early would have given.

It is computed from the stored layers when it is read, so every run has what its columns allow.
"""

# The top token's probabilities at which the rule `confidence` stops.
CONFIDENCES = (*(step / 20 for step in range(1, 20)), 0.99, 0.999, 0.9999)

# No rule by confidence stops at layer 0, where a model with tied embeddings is sure of its input.
QUERY = f"""
    WITH at_layer AS (
        SELECT run_id, example_id, position, layer, top_probability, expected_rank,
            min(layer) OVER token AS first_layer,
            max(layer) OVER token AS last_layer,
            top_token_id = last_value(top_token_id) OVER token AS is_same,
            last_value(rank) OVER token AS final_rank,
            max(CASE WHEN layer > 0 THEN top_probability END) OVER earlier AS highest_before
        FROM stored_layers
        WINDOW
            token AS (PARTITION BY run_id, example_id, position ORDER BY layer
                ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING),
            earlier AS (PARTITION BY run_id, example_id, position ORDER BY layer
                ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)),
    exits AS (
        SELECT run_id, position, layer, last_layer, top_probability, expected_rank, is_same,
            final_rank, correct,
            unnest(list_append([
                level FOR level IN ({list(CONFIDENCES)}::DOUBLE[])
                IF layer > 0 AND level > coalesce(highest_before, 0)
                    AND (layer = last_layer OR level <= top_probability)
            ], NULL)) AS confidence
        FROM at_layer JOIN stored_predictions USING (run_id, example_id)
        WHERE first_layer < last_layer)
    SELECT run_id,
        CASE WHEN confidence IS NULL THEN 'layer' ELSE 'confidence' END AS rule,
        coalesce(confidence, layer) AS threshold,
        1 - sum(layer) / sum(last_layer) AS layers_saved,
        sum(is_same::INTEGER) / count(*) AS same_token,
        CASE WHEN bool_and(
            position = 0 AND final_rank = 1 AND (correct IS NULL OR expected_rank IS NOT NULL)
        ) THEN avg(CASE
            WHEN is_same THEN correct WHEN correct IS NOT NULL THEN expected_rank = 1
        END::INTEGER) END AS accuracy
    FROM exits
    GROUP BY run_id, rule, threshold
    HAVING rule = 'layer' OR count(top_probability) = count(*)"""
