//! The record of one run of a pipeline. Each pass hands its result to [`Stages::after`]:
//!
//! ```
//! # use ferrion_opt::{Stages, passes::{pad, simplify}};
//! # let traced = ferrion_ir::parse("kernel \"empty\"\n{\n}\n")?;
//! let mut stages = Stages::keeping();
//! let simplified = stages.after("simplify", simplify(&traced))?;
//! stages.after("pad", pad(&simplified))?;
//! assert_eq!(stages.into_kept()[1].name, "pad");
//! # Ok::<(), ferrion_ir::Error>(())
//! ```

use ferrion_ir::{Error, Kernel, Result, verify};
use std::sync::LazyLock;

/// Tests verify after every pass. Users do not pay for it.
static VERIFIES: LazyLock<bool> = LazyLock::new(|| {
    cfg!(debug_assertions) || std::env::var("FERRION_VERIFY_PASSES").is_ok_and(|v| v == "1")
});

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stage {
    pub name: &'static str,
    pub text: String,
}

/// The default keeps nothing.
#[derive(Debug, Default)]
pub struct Stages {
    kept: Option<Vec<Stage>>,
}

impl Stages {
    /// Keeps the text of each stage.
    pub fn keeping() -> Self {
        Stages { kept: Some(Vec::new()) }
    }

    /// Passes on `kernel`, which the pass `name` has just made.
    pub fn after(&mut self, name: &'static str, kernel: Kernel) -> Result<Kernel> {
        if *VERIFIES {
            verify(&kernel).map_err(|error| {
                Error::internal(format!("the pass `{name}` left invalid IR: {}", error.cause))
            })?;
        }
        self.note(name, || kernel.to_string());
        Ok(kernel)
    }

    /// Records a stage that is not the tile IR.
    pub fn note(&mut self, name: &'static str, text: impl FnOnce() -> String) {
        if let Some(kept) = &mut self.kept {
            kept.push(Stage { name, text: text() });
        }
    }

    pub fn into_kept(self) -> Vec<Stage> {
        self.kept.unwrap_or_default()
    }
}
