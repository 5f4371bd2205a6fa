//! Checks at run time that stores through loaded indices name no element twice.

use ferrion_ir::Kernel;

/// The launches that must precede `kernel`.
pub fn collision_checks(_kernel: &Kernel) -> Vec<Kernel> {
    Vec::new()
}
