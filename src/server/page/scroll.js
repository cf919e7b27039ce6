// Keeps the end of the conversation in view, until the user scrolls up.
import { find } from "./dom.js";

const NEAR_END_PIXELS = 24;
const scroller = find("#scroller");
let following = true;
let lastTop = 0;

export function followEnd() {
  following = true;
  scroller.scrollTop = scroller.scrollHeight;
}

scroller.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (scrollHeight - scrollTop - clientHeight < NEAR_END_PIXELS) following = true;
  else if (scrollTop < lastTop) following = false;
  lastTop = scrollTop;
};

// Reasoning that the user unfolds should stay where it is.
scroller.onclick = ({ target }) => {
  if (target.matches("details:not([open]) summary")) following = false;
};

const observer = new ResizeObserver(() => following && followEnd());
observer.observe(find("#turns"));
observer.observe(scroller);
