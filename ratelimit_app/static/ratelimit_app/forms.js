// A double click sends a form once. The second save would be refused, after the first had worked.
"use strict";
{
  const QUIET_MS = 5000;
  let sentAt = -Infinity;
  document.addEventListener("submit", (event) => {
    if (event.defaultPrevented || event.target.method !== "post") return;
    if (event.timeStamp - sentAt < QUIET_MS) event.preventDefault();
    else sentAt = event.timeStamp;
  });
  addEventListener("pageshow", () => (sentAt = -Infinity));
}
