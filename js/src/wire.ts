/** Reads the frames that nbmonitor/view/wire.py writes. */

import { parseJson } from "./json";

const TYPES = {
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  float32: Float32Array,
  float64: Float64Array,
};

export type Numbers = Uint8Array | Uint16Array | Uint32Array | Float32Array | Float64Array;

export interface Frame<Data> {
  data: Data;
  arrays: Map<string, Numbers>;
}

interface FrameHeader<Data> {
  data: Data;
  arrays: Record<string, [type: keyof typeof TYPES, offset: number, length: number]>;
}

export function decode<Data>(view: ArrayBufferView): Frame<Data> {
  const bytes = new Uint8Array(view.buffer, view.byteOffset, view.byteLength);
  const start = 4 + new DataView(view.buffer, view.byteOffset).getUint32(0, true);
  const header = parseJson<FrameHeader<Data>>(new TextDecoder().decode(bytes.subarray(4, start)));
  const arrays = new Map<string, Numbers>();
  for (const [name, [type, offset, length]] of Object.entries(header.arrays)) {
    const from = start + offset;
    // Copied, because a typed array must be aligned and a frame can start at any byte.
    const copy = bytes.slice(from, from + length * TYPES[type].BYTES_PER_ELEMENT);
    arrays.set(name, new TYPES[type](copy.buffer));
  }
  return { data: header.data, arrays };
}

/** A frame's array, or an empty one if the frame has none of that name. */
export function column(frame: Frame<unknown>, name: string): Numbers {
  return frame.arrays.get(name) ?? new Uint8Array();
}

/** The bytes of a saved copy: base64 of a zlib stream. */
export async function inflate(base64: string): Promise<Uint8Array> {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}
