//! Counts of tool calls, for `/metrics`.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    calls: Family<Labels, Counter>,
    durations: Family<Labels, Histogram>,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            calls: Family::default(),
            durations: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 9))),
        }
    }
}

impl Metrics {
    pub fn answered(&self, tool: &str, is_error: bool, seconds: f64) {
        self.calls
            .get_or_create(&vec![("tool", tool.into()), ("outcome", if is_error { "error" } else { "ok" }.into())])
            .inc();
        self.durations.get_or_create(&vec![("tool", tool.into())]).observe(seconds);
    }

    /// Counts a refused call. The tool is left out, since its name is the caller's own text.
    pub fn refused(&self) {
        self.calls.get_or_create(&vec![("tool", String::new()), ("outcome", "refused".into())]).inc();
    }

    pub fn register(&self, registry: &mut Registry) {
        registry.register("calls", "Tool calls", self.calls.clone());
        registry.register("call_duration_seconds", "Time to answer a tool call", self.durations.clone());
    }
}
