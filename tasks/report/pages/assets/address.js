// A page's state is kept after the # of its address, so that Back, a reload and a shared link restore it.

const stateGetters = []; // one for each view on the page, whose names differ

// `getState()` gives an object, whose null values are left out. `restore(params)` is called now and
// whenever the address changes. Returns the function to call after the state has changed.
// A notebook's address is not ours, and is left alone.
function keepInAddress(getState, restore) {
  if (!document.documentElement.hasAttribute("data-reslens")) {
    restore(new URLSearchParams());
    return () => {};
  }
  stateGetters.push(getState);
  const currentHash = () => location.hash.slice(1);

  function save() {
    const entries = stateGetters.flatMap((get) => Object.entries(get())).filter(([, value]) => value !== null);
    const hash = String(new URLSearchParams(entries));
    if (hash !== currentHash()) history.replaceState(null, "", `#${hash}`);
  }

  addEventListener("hashchange", (event) => {
    const hash = new URL(event.newURL).hash.slice(1); // another view may have saved since
    // A link to a section changes the address but not the state, which goes back into it.
    const isSection = document.getElementById(hash) !== null;
    if (isSection) save();
    else restore(new URLSearchParams(hash));
  });
  restore(new URLSearchParams(currentHash()));
  return save;
}

// A shared link opens at its view. After Back or a reload, the browser finds the place.
function isNewVisit() {
  return performance.getEntriesByType("navigation")[0].type === "navigate";
}

// An address may have been edited, so anything but a whole number gives null.
function wholeNumberIn(params, name) {
  const text = params.get(name) ?? "";
  return /^\d+$/.test(text) ? Number(text) : null;
}
