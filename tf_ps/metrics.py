"""Click metrics, for one process or over all workers."""

from tf_ps.training.summed_metrics import ClickMetrics, over_workers
from tf_ps.training.user_auc import user_auc

__all__ = ["ClickMetrics", "over_workers", "user_auc"]
