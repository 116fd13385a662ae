// A link may lead to a folded section, or into one.
function unfoldTarget() {
  const target = document.getElementById(decodeURIComponent(location.hash.slice(1)));
  const fold = target?.closest("details");
  if (fold && !fold.open) {
    fold.open = true;
    target.scrollIntoView();
  }
}
addEventListener("hashchange", unfoldTarget);
unfoldTarget();

// On a phone the list of contents lies over the text, so it closes once a chapter is chosen.
const jump = document.querySelector(".jump");
jump.addEventListener("click", (event) => {
  if (event.target.closest("a")) jump.open = false;
});
