// A string in "localStorage" or "sessionStorage". Where the browser forbids those, it lasts until a reload.
export function stored(area, name) {
  let value = "";
  try {
    value = window[area].getItem(name) ?? "";
  } catch {}
  return {
    get: () => value,
    set(next) {
      value = next;
      try {
        window[area].setItem(name, next);
      } catch {}
    },
  };
}
