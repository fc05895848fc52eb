"""Click metrics, for one process or over all workers."""

from tf_ps.metrics.per_user import user_auc
from tf_ps.metrics.summed_metrics import ClickMetrics, over_workers

__all__ = ["ClickMetrics", "over_workers", "user_auc"]
