// Puts quantities into words.

export const whole = (number) => number.toLocaleString("en");
export const counted = (number, one, many = `${one}s`) => `${whole(number)} ${number === 1 ? one : many}`;
export const short = (id) => id.slice(0, 12);

/** `units` holds each unit's name, and how many of it make the next. */
function scaled(amount, units) {
  for (const [name, size = Infinity] of units) {
    if (amount < size) return `${Number(amount.toPrecision(3))} ${name}`;
    amount /= size;
  }
}

export const callTime = (microseconds) => scaled(microseconds, [["µs", 1000], ["ms", 1000], ["s"]]);
export const duration = (seconds) => scaled(Number(seconds.toFixed(1)), [["s", 60], ["min", 60], ["h", 24], ["d"]]);
export const fileSize = (bytes) => scaled(bytes, [["B", 1024], ["KiB", 1024], ["MiB", 1024], ["GiB"]]);

/** It is rounded down, so that only a share without exceptions is 100%. */
export const percentage = (part, all) => (all ? `${Math.floor((1000 * part) / all) / 10}%` : "-");

export function ago(time) {
  const minutes = Math.floor((Date.now() / 1000 - time) / 60);
  return minutes < 1 ? "just now" : `${duration(60 * minutes)} ago`;
}
