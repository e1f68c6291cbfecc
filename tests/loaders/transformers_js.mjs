// node transformers_js.mjs PACKAGES FOLDER TEXT... prints the sentence vectors that transformers.js gets from FOLDER.
import { createRequire } from "node:module";
import { join } from "node:path";

const [packages, folder, ...texts] = process.argv.slice(2);
const { env, pipeline } = createRequire(join(packages, "index.js"))("@huggingface/transformers");
env.allowRemoteModels = false;
const embed = await pipeline("feature-extraction", folder);
console.log(JSON.stringify((await embed(texts, { pooling: "mean" })).tolist()));
