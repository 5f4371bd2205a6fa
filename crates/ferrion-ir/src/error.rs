//! Errors as data: a kind, a cause, a remedy and the user's line. They are rendered at the edge.

use crate::named_enum;
use std::fmt;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A place in the user's source.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Location {
    pub file: String,
    /// Counted from 1; 0 when the place is unknown.
    pub line: u32,
    /// Counted from 0, in characters.
    pub column: u32,
    /// The whole line.
    pub text: String,
}

named_enum! {
    /// Each kind is spelled as the Python exception class that it becomes.
    ErrorKind {
        /// The user's `assert` in device code.
        AssertionFailed = "AssertionFailed",
        CantCombineTypes = "CantCombineTypesInControlFlow",
        ControlFlowTensorMismatch = "ControlFlowTensorMismatch",
        DataDependentOutputShape = "DataDependentOutputShapeNotSupported",
        DeviceError = "DeviceError",
        DeviceMismatch = "DeviceMismatch",
        DotBatchDimensionMismatch = "DotBatchDimensionMismatch",
        IndexOutOfRange = "IndexOutOfRange",
        /// A broken invariant: our bug, never the user's.
        Internal = "InternalError",
        InvalidApiUsage = "InvalidAPIUsage",
        InvalidConfig = "InvalidConfig",
        InvalidIndexingType = "InvalidIndexingType",
        /// IR text that does not parse or verify.
        InvalidIr = "InvalidIr",
        InvalidJaggedTileUsage = "InvalidJaggedTileUsage",
        InvalidSliceStep = "InvalidSliceStep",
        InvalidTileRange = "InvalidTileRange",
        LimitExceeded = "LimitExceeded",
        /// A driver, NVRTC or a C compiler is not installed.
        MissingDependency = "MissingDependency",
        NestedDeviceLoopsConflict = "NestedDeviceLoopsConflict",
        /// A gradient reaches something that has no derivative.
        NoDerivative = "NoDerivative",
        NotAllowedOnDevice = "NotAllowedOnDevice",
        /// The order of atomics would reach a result that must repeat exactly.
        NotDeterministic = "NotDeterministic",
        RacingStores = "RacingStores",
        RankMismatch = "RankMismatch",
        ShapeMismatch = "ShapeMismatch",
        ShapeSpecializingAllocation = "ShapeSpecializingAllocation",
        /// The simulator found a race, a stray access or a deadlock.
        SimulationFault = "SimulationFault",
        TensorSliceBound = "TensorSliceBound",
        /// A tuned block size would reach the result.
        TileDependence = "TileDependence",
        TorchOpTracing = "TorchOpTracingError",
        TypeInference = "TypeInferenceError",
        Unsupported = "Unsupported",
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub kind: ErrorKind,
    pub cause: String,
    /// What to do instead; empty when the cause says it.
    pub remedy: String,
    pub location: Option<Box<Location>>,
}

impl Error {
    pub fn new(kind: ErrorKind, cause: impl Into<String>) -> Self {
        Error { kind, cause: cause.into(), remedy: String::new(), location: None }
    }

    pub fn internal(cause: impl Into<String>) -> Self {
        Error::new(ErrorKind::Internal, cause).remedy("This is a bug in Ferrion; please report it.")
    }

    pub fn remedy(mut self, remedy: impl Into<String>) -> Self {
        self.remedy = remedy.into();
        self
    }

    /// Attaches `location`, unless it is unknown or the error already has a closer one.
    pub fn at(mut self, location: &Location) -> Self {
        if self.location.is_none() && location.line > 0 {
            self.location = Some(Box::new(location.clone()));
        }
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.kind, self.cause)?;
        if let Some(at) = &self.location {
            write!(f, "\n  {}:{}\n    {}", at.file, at.line, at.text.trim())?;
        }
        if !self.remedy.is_empty() {
            write!(f, "\n{}", self.remedy)?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {}
