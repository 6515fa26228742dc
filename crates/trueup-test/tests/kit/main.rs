//! The test kit, tested through its public API.

mod control_plane;
