// Numbers as wording.py writes them, so that one reads the same wherever it stands.

// Rounds as Python does: an exact tie goes to the even digit, where toFixed would round it up.
function fixed(value, places) {
  const longer = value.toFixed(places + 30);
  const isTieAfterEvenDigit = /[02468]50{29}$/.test(longer);
  return isTieAfterEvenDigit ? longer.slice(0, -30) : value.toFixed(places);
}

function thousands(count) {
  return count.toLocaleString("en-US");
}

function percent(share) {
  if (share > 0 && share < 0.0005) return "<0.1%";
  return `${fixed(100 * share, 1)}%`;
}

function natsText(nats) {
  if (nats === null || nats === Infinity) return "∞";
  return fixed(Math.max(nats, 0), 2);
}

function probabilityText(nats) {
  return percent(Math.exp(-nats));
}

// The first layer from which `isLeading(layer)` holds through to the last, or null if it fails there.
function firstLayerOfLead(lastLayer, isLeading) {
  if (!isLeading(lastLayer)) return null;
  let layer = lastLayer;
  while (layer > 0 && isLeading(layer - 1)) layer -= 1;
  return layer;
}
