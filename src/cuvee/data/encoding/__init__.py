"""The encoding of columns of any type as sparse features."""

from cuvee.data.encoding.binning import Bins
from cuvee.data.encoding.encoder import Encoder, check_feature_type
from cuvee.data.encoding.type_inference import FeatureType, infer_type

__all__ = ["Bins", "Encoder", "FeatureType", "check_feature_type", "infer_type"]
