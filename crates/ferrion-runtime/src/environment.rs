//! Environment variables, and the log that one of them turns on.

/// `FERRION_<name>`, or else `HELION_<name>`. An empty value counts as unset.
pub fn variable(name: &str) -> Option<String> {
    ["FERRION_", "HELION_"].iter().find_map(|prefix| {
        let value = std::env::var(format!("{prefix}{name}")).ok()?;
        Some(value.trim().to_owned()).filter(|value| !value.is_empty())
    })
}

pub fn flag(name: &str) -> bool {
    variable(name).is_some_and(|value| !["0", "false", "no", "off"].contains(&value.to_lowercase().as_str()))
}

/// Logs a detail for debugging. `FERRION_LOGS` raises it to the level that shows by default.
pub fn log(line: impl FnOnce() -> String) {
    let level = if flag("LOGS") { log::Level::Info } else { log::Level::Debug };
    if log::log_enabled!(target: "ferrion", level) {
        log::log!(target: "ferrion", level, "{}", line());
    }
}
