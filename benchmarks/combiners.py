"""Every combiner, fitted on one out-of-fold table: `python -m benchmarks.combiners DATA_SET_DIRECTORY`."""

import argparse
from pathlib import Path

import cuvee
from benchmarks.definitions import Data
from benchmarks.tables import format_markdown

VARIANTS = {
    "auto": cuvee.Auto(),
    "weighted": cuvee.FeatureWeighted(),
    "boosted trees": cuvee.BoostedTrees(),
    "neural network": cuvee.NeuralNetwork(),
    "trees": cuvee.RandomTrees(),
    "trees, pruned": cuvee.RandomTrees(prune=True),
    "clusters": cuvee.RandomClusters(),
    "clusters, 1/D": cuvee.RandomClusters(interpolation="inverse"),
    "error": cuvee.ErrorWeights(),
    "error, 1/MSE": cuvee.ErrorWeights(rule="inverse"),
    "error, no cross terms": cuvee.ErrorWeights(cross_terms=False),
    "error, not stacked": cuvee.ErrorWeights(stacked=False),
    "spectrum": cuvee.Spectrum(),
    "svm": cuvee.PairClassifier(),
    "svm, votes": cuvee.PairClassifier(by="votes"),
    "svm, decision trees": cuvee.PairClassifier(classifier="tree"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a data set of ratings; its queries have no times")
    data = Data.read(parser.parse_args().directory)
    model = cuvee.fit(data.train, users=data.users, items=data.items)
    print(format_markdown(model.compare(VARIANTS, data.test.drop("time", strict=False)).to_dicts()))


if __name__ == "__main__":
    main()
