//! A Tokio runtime on a thread of its own. What runs there outlives the runtime of any one test, goes on while a test
//! blocks, and can be stopped dead.

use std::{io, thread};

use tokio::{runtime, sync::oneshot, task::JoinHandle};

/// Dropping this drops every task at its current await, and returns once none can run again.
pub(crate) struct Background {
    runtime: runtime::Handle,
    running: Option<(oneshot::Sender<()>, thread::JoinHandle<()>)>,
}

impl Background {
    pub(crate) fn new(name: &str) -> io::Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel::<()>();
        let thread = thread::Builder::new().name(name.into()).stack_size(8 << 20).spawn(move || {
            let _ = runtime.block_on(stopped);
            runtime.shutdown_background();
        })?;
        Ok(Self { runtime: handle, running: Some((stop, thread)) })
    }

    /// Sockets made while the guard lives belong to this runtime.
    pub(crate) fn enter(&self) -> runtime::EnterGuard<'_> {
        self.runtime.enter()
    }

    pub(crate) fn spawn<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        self.runtime.spawn(task)
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
