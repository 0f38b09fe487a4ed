// How any module asks `app.js` for work, without importing it.

export const signals = new EventTarget();

/** The screen should be drawn again, from what is known. */
export const redraw = () => signals.dispatchEvent(new Event("redraw"));

/** What the page shows may have changed on the controller. */
export const reload = () => signals.dispatchEvent(new Event("reload"));

/** A second or less has passed, and the controller is there. */
export const tick = () => signals.dispatchEvent(new Event("tick"));

/** @param {number} milliseconds */
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
