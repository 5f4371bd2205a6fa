//! NVIDIA GPUs, through the driver and NVRTC. Both are loaded on first use, so neither is needed to build.
//!
//! Kernels run in a device's primary context, which is the one that PyTorch uses.

/// Declares a table of a shared library's functions, and `open`, which fills it.
macro_rules! library {
    ($name:ident { $($field:ident = $symbol:literal ($($argument:ty),*) -> $result:ty;)* }) => {
        pub struct $name {
            #[allow(dead_code, reason = "only some tables have functions that a version may lack")]
            library: &'static libloading::Library,
            $(pub $field: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $name {
            fn open(path: &std::path::Path) -> Result<Self, String> {
                let library = $crate::cuda::open_for_good(path)?;
                // SAFETY: each type is the one that the library's header declares for that symbol.
                unsafe { Ok($name { library, $($field: *library.get($symbol).map_err($crate::cuda::explain)?,)* }) }
            }
        }
    };
}

mod device;
mod driver;
mod foreign;
mod function;
mod graph;
mod lines;
pub mod nvrtc;
mod nvshmem;
mod timing;

pub use device::{Gpu, Stream};
pub(crate) use foreign::Foreign;
pub use function::Function;
pub(crate) use function::MapShape;
pub use graph::Graph;
pub(crate) use timing::Event;

fn open_for_good(path: &std::path::Path) -> Result<&'static libloading::Library, String> {
    // SAFETY: NVIDIA's libraries ask nothing of their loader, and they are never unloaded.
    let library = unsafe { libloading::Library::new(path) }.map_err(explain)?;
    Ok(Box::leak(Box::new(library)))
}

fn explain(error: libloading::Error) -> String {
    std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
}
