"""The mean AUC of `tf-ps train` over five seeds, for each precision of the stored vectors."""

import argparse
import contextlib
import io
import json
import statistics

from tf_ps.cli.train import train

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training")
    parser.add_argument("validation")
    args, more = parser.parse_known_args()
    for precision in ("float32", "float16", "bfloat16"):
        aucs = []
        for seed in range(5):
            options = [f"--precision={precision}", f"--seed={seed}", "--json", *more]
            with contextlib.redirect_stdout(io.StringIO()) as out:
                train.main(
                    [args.training, "--validation", args.validation, *options],
                    standalone_mode=False,
                )
            aucs.append(round(json.loads(out.getvalue())["auc"], 4))
        print(
            json.dumps(
                {"precision": precision, "mean_auc": round(statistics.mean(aucs), 4), "aucs": aucs}
            )
        )
