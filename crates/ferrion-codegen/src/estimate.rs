//! What a cost model expects of one root loop under one schedule.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    /// For all launches of the plan.
    pub seconds: f64,
    pub bytes: f64,
    /// What those bytes take at full bandwidth.
    pub memory_seconds: f64,
    pub flops: f64,
    /// What those operations take at the peak rate.
    pub compute_seconds: f64,
    /// What the model sees holding it back.
    pub limit: &'static str,
}
