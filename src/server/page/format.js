// Figures in words.

export const number = (value, decimals = 0) => value.toLocaleString("en", { maximumFractionDigits: decimals });

export const count = (value, one, many = `${one}s`) => `${number(value)} ${value === 1 ? one : many}`;

export const size = ({ width, height }) => `${width} × ${height}`;

export const duration = (ms) => (ms < 1000 ? `${number(ms)} ms` : `${number(ms / 1000, 1)} s`);

export const bytes = (value) => (value < 1e6 ? `${Math.ceil(value / 1e3)} kB` : `${number(value / 1e6, 1)} MB`);
