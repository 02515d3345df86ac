// Trains the same saved step as train.py with onnxruntime-web, the WebAssembly build for browsers.
//
//   npm install --prefix examples/plain_loop
//   node examples/plain_loop/train.mjs out

import { readFile } from "node:fs/promises";
import { join } from "node:path";
import * as ort from "onnxruntime-web";

const BATCH = 40;
const TYPES = {
  F32: ["float32", Float32Array],
  I64: ["int64", BigInt64Array],
  BOOL: ["bool", Uint8Array],
};

// A safetensors file is the length of a JSON header, the header, and then the tensors' bytes.
async function loadTensors(path) {
  const file = await readFile(path);
  const start = 8 + Number(file.readBigUInt64LE(0));
  const { __metadata__, ...entries } = JSON.parse(file.toString("utf8", 8, start));
  const tensors = {};
  for (const [name, { dtype, shape, data_offsets: offsets }] of Object.entries(entries)) {
    const [type, Values] = TYPES[dtype];
    const bytes = new Uint8Array(file.subarray(start + offsets[0], start + offsets[1]));
    tensors[name] = new ort.Tensor(type, new Values(bytes.buffer), shape);
  }
  return tensors;
}

function batchOf(tensor, start) {
  const [count, ...rest] = tensor.dims;
  const row = tensor.size / count;
  const values = tensor.data.slice(start * row, (start + BATCH) * row);
  return new ort.Tensor(tensor.type, values, [values.length / row, ...rest]);
}

ort.env.wasm.numThreads = 1;
const folder = process.argv[2];
const session = await ort.InferenceSession.create(await readFile(join(folder, "step.onnx")));
const state = await loadTensors(join(folder, "step.safetensors"));
const data = await loadTensors(join(folder, "sideways.safetensors"));

for (let start = 0; start < data.y_train.size; start += BATCH) {
  const batch = { image: batchOf(data.x_train, start), labels: batchOf(data.y_train, start) };
  const outputs = await session.run({ ...batch, ...state });
  for (const name in state) state[name] = outputs[`${name}.next`];
  console.log(`loss ${outputs.loss.data[0].toFixed(4)}`);
}
