//! Polls, streams and triggers.

use std::{
    collections::BTreeMap,
    io::{Read, Write},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures::StreamExt;
use parking_lot::Mutex;
use trueup::{Source, Trigger};

use crate::stage::*;

/// A system outside Kubernetes: a number for each key.
#[derive(Default)]
struct Stock {
    items: Mutex<BTreeMap<String, u32>>,
    down: AtomicBool,
    /// When each key was asked for.
    asked: Mutex<BTreeMap<String, Vec<Instant>>>,
}

impl Stock {
    fn of(items: &[(&str, u32)]) -> &'static Self {
        let stock = leak(Self::default());
        items.iter().for_each(|(key, count)| stock.set(key, *count));
        stock
    }

    fn set(&self, key: &str, count: u32) {
        self.items.lock().insert(key.into(), count);
    }

    fn ask(&self, key: &str) -> Result<BTreeMap<String, u32>> {
        self.asked.lock().entry(key.into()).or_default().push(Instant::now());
        if self.down.load(Relaxed) { Err("the warehouse is closed".into()) } else { Ok(self.items.lock().clone()) }
    }

    fn times(&self, key: &str) -> Vec<Instant> {
        self.asked.lock().get(key).cloned().unwrap_or_default()
    }

    async fn wait_polls(&self, key: &str, more: usize) {
        let goal = self.times(key).len() + more;
        eventually(&format!("{key:?} is polled {more} more times"), async || self.times(key).len() >= goal).await;
    }

    /// Polls the key in each Widget's text.
    fn poll_each(&'static self, interval: Duration) -> Source<u32> {
        Source::poll_each("stock", interval, move |widget: Arc<Widget>| async move {
            Ok(self.ask(&widget.spec.text)?.get(&widget.spec.text).copied().unwrap_or(0))
        })
    }
}

fn polling(journal: Journal, source: Source<u32>) -> Controller<Script> {
    let read = source.clone();
    reading(move |widget, cx| {
        journal.note(widget, cx.polled(&read)?);
        Ok(())
    })
    .source(&source)
}

fn by_key(journal: Journal, source: Source<u32>) -> Controller<Script> {
    let read = source.clone();
    reading(move |widget, cx| {
        journal.note(widget, format!("{:?}", cx.read(&read, &widget.spec.text)?));
        Ok(())
    })
    .source(&source)
}

fn readiness(operator: &TestOperator) -> String {
    let mut stream = std::net::TcpStream::connect(operator.handle().health_probe_address().unwrap()).unwrap();
    stream.write_all(b"GET /readyz HTTP/1.0\r\n\r\n").unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

#[tokio::test]
async fn a_poll_for_each_primary_wakes_only_on_a_change_follows_its_spec_and_stops_with_it() {
    let ((ns, journal), stock) = (stage().await, Stock::of(&[("nuts", 1), ("bolts", 2), ("pins", 3)]));
    let operator = run(&ns, move || polling(journal, stock.poll_each(SOON))).await;
    create_all(&ns, [widget("a", "nuts"), widget("b", "bolts")]).await;
    journal.expect(&operator, &["a 1", "b 2"]).await;
    // The wait for a first poll shows nowhere.
    expect_writes(&operator, &["patch widgets/status a", "patch widgets/status b"]).await;

    stock.set("nuts", 5);
    stock.wait_polls("bolts", 3).await;
    journal.expect(&operator, &["a 5"]).await;
    edit(&ns, "a", json!({"text": "pins"})).await;
    journal.expect(&operator, &["a 3"]).await;

    ns.delete::<Widget>("b").await;
    let ended = || ["nuts", "bolts"].map(|key| stock.times(key).len());
    eventually("only one poll is left", async || {
        let before = ended();
        stock.wait_polls("pins", 10).await;
        ended() == before
    })
    .await;
}

#[tokio::test]
async fn one_poll_is_fanned_out_by_key_and_its_failure_is_an_error_and_never_absence() {
    let ((ns, journal), stock) = (stage().await, Stock::of(&[("nuts", 1), ("bolts", 2)]));
    let all = move || Source::poll_all("stock", SOON, move || async move { stock.ask("all") });
    create_all(&ns, [widget("a", "nuts"), widget("b", "bolts"), widget("c", "pins")]).await;
    let controller = move || by_key(journal, all()).backoff(NEVER, NEVER);
    let operator = ns.run(move || operator(controller()).health_probe_bind_address("127.0.0.1:0")).await;
    journal.expect(&operator, &["a Some(1)", "b Some(2)", "c None"]).await;

    stock.set("pins", 3);
    stock.items.lock().remove("nuts");
    journal.expect(&operator, &["a None", "c Some(3)"]).await;

    assert!(!readiness(&operator).contains("warehouse"));
    stock.down.store(true, Relaxed);
    for name in ["a", "b", "c"] {
        assert_eq!(unready(&ns, name, "Failed").await, "polling \"stock\" failed: the warehouse is closed");
    }
    assert!(readiness(&operator).contains("the warehouse is closed"), "{}", readiness(&operator));
    assert_eq!(journal.take(), [""; 0]);
    stock.down.store(false, Relaxed);
    journal.expect(&operator, &["a None", "b Some(2)", "c Some(3)"]).await;
    assert!(!readiness(&operator).contains("warehouse"));
}

#[tokio::test]
async fn polls_have_jitter_and_back_off_while_they_fail() {
    let ((ns, journal), interval) = (stage().await, Duration::from_millis(200));
    let (steady, broken) = (Stock::of(&[]), Stock::of(&[]));
    broken.down.store(true, Relaxed);
    create_all(&ns, ["a", "b", "c", "d"].map(|name| widget(name, name))).await;
    let _operator = run(&ns, move || {
        polling(journal, steady.poll_each(interval))
            .source(&Source::poll_all("broken", SOON, move || async move { broken.ask("all") }))
    })
    .await;
    let gaps = |times: &[Instant]| times.windows(2).map(|pair| pair[1] - pair[0]).collect::<Vec<_>>();

    // A busy machine can only make a gap longer.
    let all_gaps = || steady.asked.lock().values().flat_map(|times| gaps(times)).collect::<Vec<_>>();
    eventually("a poll comes early", async || all_gaps().iter().any(|gap| *gap < interval)).await;
    assert!(all_gaps().iter().all(|gap| *gap >= interval.mul_f64(0.9)));
    eventually("the broken poll has failed six times", async || broken.times("all").len() >= 6).await;
    let gaps = gaps(&broken.times("all"));
    assert!(gaps.iter().zip([1, 2, 4, 8, 16]).all(|(gap, times)| *gap >= SOON * times), "{gaps:?}");
}

#[tokio::test]
async fn only_so_many_polls_run_at_a_time() {
    let ((ns, journal), latch, began) = (stage().await, Latch::new_shut(), Journal::new());
    let poll = move |widget: Arc<Widget>| async move {
        began.note(&*widget, "began");
        latch.pass().await;
        Ok(1)
    };
    create_all(&ns, ["a", "b", "c", "d", "e"].map(|name| widget(name, ""))).await;
    let once = move || Source::poll_each("slow", Duration::MAX, poll).timeout(Duration::MAX).concurrency(2);
    let operator = run(&ns, move || polling(journal, once())).await;
    eventually("two polls have begun", async || began.lines().len() >= 2).await;
    settle(&operator).await;
    assert_eq!(began.lines().len(), 2);

    latch.open();
    journal.expect(&operator, &["a 1", "b 1", "c 1", "d 1", "e 1"]).await;
}

#[tokio::test]
async fn a_poll_that_hangs_or_panics_is_an_error_to_its_own_primary_until_it_heals() {
    let ((ns, journal), healed) = (stage().await, Latch::new_shut());
    let poll = move |widget: Arc<Widget>| async move {
        match &*widget.name_any() {
            _ if healed.is_open() => Ok(2),
            "hangs" => std::future::pending().await,
            "panics" => panic!("out of cheese"),
            _ => Ok(1),
        }
    };
    let source = move || Source::poll_each("flaky", SOON, poll).timeout(SOON * 5);
    let _operator = run(&ns, move || polling(journal, source()).backoff(NEVER, NEVER)).await;
    create_all(&ns, ["hangs", "panics", "normal"].map(|name| widget(name, ""))).await;
    assert_eq!(unready(&ns, "hangs", "Failed").await, "polling \"flaky\" failed: no answer within 50ms");
    assert_eq!(unready(&ns, "panics", "Failed").await, "polling \"flaky\" failed: panicked: out of cheese");
    journal.wait("normal 1").await;

    healed.open();
    ns.wait_ready::<Widget>("hangs").await;
    ns.wait_ready::<Widget>("panics").await;
}

#[tokio::test]
async fn a_stream_holds_the_latest_value_of_each_key_and_wakes_its_readers_on_a_change() {
    let (ns, journal) = stage().await;
    let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
    let feed = futures::stream::poll_fn(move |cx| receiver.poll_recv(cx));
    let source = Source::stream("feed", feed.inspect(|(key, _): &(String, _)| assert!(key != "poison", "bad message")));
    let send = |key: &str, value| sender.send((key.to_owned(), value)).unwrap();
    let operator = run(&ns, move || by_key(journal, source.clone())).await;
    create_all(&ns, [widget("a", "nuts"), widget("b", "bolts")]).await;
    assert_eq!(unready(&ns, "a", "Missing").await, "the source \"feed\" has not yet reported \"nuts\"");

    send("nuts", Some(1));
    send("bolts", None);
    journal.expect(&operator, &["a Some(1)", "b None"]).await;
    send("nuts", Some(1));
    send("pins", Some(9));
    send("bolts", Some(2));
    journal.expect(&operator, &["b Some(2)"]).await;

    send("poison", None);
    assert_eq!(unready(&ns, "a", "Failed").await, "the stream \"feed\" panicked: bad message");
}

#[tokio::test]
async fn a_trigger_wakes_one_primary_or_all_and_a_source_must_be_declared() {
    let ((ns, journal), trigger) = (stage().await, Trigger::new());
    let (listening, undeclared) = (trigger.clone(), Stock::of(&[]).poll_each(NEVER));
    let script = <Script>::sync(move |widget, cx| {
        journal.note(widget, "ran");
        widget.spec.on.then(|| cx.polled(&undeclared)).transpose()?;
        Ok(())
    });
    create_all(&ns, [widget("a", ""), widget("b", "")]).await;
    let operator = run(&ns, move || widgets(script.clone()).trigger(&listening)).await;
    journal.expect(&operator, &["a ran", "b ran"]).await;
    expect_writes(&operator, &["patch widgets/status a", "patch widgets/status b"]).await;

    for (namespace, name) in [(ns.name(), "a"), (ns.name(), "nobody"), ("elsewhere", "b"), ("", "")] {
        trigger.wake(namespace, name);
    }
    journal.expect(&operator, &["a ran"]).await;
    trigger.wake_all();
    journal.expect(&operator, &["a ran", "b ran"]).await;
    assert_eq!(operator.proxy().requests(Match::all()).len(), 0);

    edit(&ns, "a", json!({"on": true})).await;
    assert!(unready(&ns, "a", "Misconfigured").await.contains("add `.source(&source)`"));
}

#[tokio::test]
async fn ten_thousand_polled_primaries_with_nothing_changing_cause_no_pass_and_no_request() {
    const PRIMARIES: usize = 10_000;
    let ns = PLANE.namespace().await;
    let [polls, passes, answered] = [(); 3].map(|()| leak(AtomicUsize::new(0)));
    create_all(&ns, (0..PRIMARIES).map(|n| config_map(&format!("m{n}"), ""))).await;
    let controller = move || {
        let source = Source::poll_each("steady", Duration::from_secs(1), move |map: Arc<ConfigMap>| async move {
            polls.fetch_add(1, Relaxed);
            Ok(map.name_any())
        });
        let read = source.clone();
        let script = Script::<ConfigMap>::sync(move |_, cx| {
            passes.fetch_add(1, Relaxed);
            cx.polled(&read)?;
            answered.fetch_add(1, Relaxed);
            Ok(())
        });
        Controller::new("maps", script).source(&source)
    };
    let operator = run(&ns, controller).await;
    eventually("every primary has its first answer", async || answered.load(Relaxed) >= PRIMARIES).await;

    operator.proxy().clear();
    let (passes_before, goal) = (passes.load(Relaxed), polls.load(Relaxed) + 2 * PRIMARIES);
    eventually("there have been two more rounds of polls", async || polls.load(Relaxed) >= goal).await;
    assert_eq!(passes.load(Relaxed), passes_before);
    assert_eq!(operator.proxy().requests(Match::all()).len(), 0);
}
