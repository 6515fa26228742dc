//! The gateway on a real control plane.
