// Numbers, amounts and times, in words.

const plain = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const rough = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const dates = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });
const clocks = new Intl.DateTimeFormat(undefined, { hour: "numeric", minute: "2-digit", second: "2-digit" });

const TRUSTED_SKEW = 10; // seconds: the server's dates are whole seconds, and come late
let skew = 0;

/** Durations and charts follow the server's clock, since a wall screen's own may be far out. */
export function setClock(date) {
  const found = (Date.parse(date) - Date.now()) / 1000;
  skew = Math.abs(found) > TRUSTED_SKEW ? found : 0;
}

export const now = () => Date.now() / 1000 + skew;
export const number = (value) => (Math.abs(value) < 10 ? plain : rough).format(value ?? 0);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const date = (time) => (time ? dates.format(time * 1000) : "");
export const clock = (time) => clocks.format(time * 1000);
export const sum = (items, pick) => items.reduce((total, item) => total + (pick(item) ?? 0), 0);
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const byName = new Intl.Collator("en", { numeric: true }).compare;

export function size(bytes) {
  const power = Math.min(5, Math.max(0, Math.floor(Math.log2(bytes || 1) / 10)));
  return `${rough.format(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

/** The two largest units. */
export function duration(seconds) {
  const whole = Math.max(0, Math.floor(seconds));
  for (const [large, length, small, step] of [["d", 86400, "h", 3600], ["h", 3600, "m", 60], ["m", 60, "s", 1]]) {
    const rest = Math.floor((whole % length) / step);
    if (whole >= length) return `${Math.floor(whole / length)}${large}${rest ? ` ${rest}${small}` : ""}`;
  }
  return `${whole}s`;
}

export function amounts(named) {
  const { GPU, CPU, memory, ...custom } = named;
  const others = Object.entries(custom).map(([name, amount]) => `${number(amount)} ${name}`);
  const parts = [GPU && counted(GPU, "GPU"), CPU && counted(CPU, "CPU"), memory && size(memory), ...others];
  return parts.filter(Boolean).join(", ");
}

/** A command, as it would be typed. */
export function command(words) {
  return words.map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(" ");
}
