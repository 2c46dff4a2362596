// Rank the results of mdBook's search. Its own ranking favours short sections and source files,
// takes `--stop` for "stop", and cannot tell the row of a table from the rest of a long section.
// Its box, index, stemmer and highlighting stay. search.py supplies `bookSearch`.
(() => {
    "use strict";

    const NAME_WEIGHT = 2; // of a word in a heading or in a row's first cell
    const SOURCE_WEIGHT = 0.2; // source files come first only for what nothing else mentions
    const EXPLAINS_WEIGHT = 1.15; // the section that explains a symptom or a term comes first
    const SIGNPOST_WEIGHT = 0.9; // before the row that points to it
    const EXERCISE_WEIGHT = 0.8; // and before an exercise on it
    const EXERCISE = /^(Your turn|Exercise)/;
    const DOWNLOAD_NOTE = /Download this notebook.*?has the details\./s; // in every chapter

    // mdBook stems each word of each result at every key, so it gains from this memory too.
    const [stems, stemmer] = [new Map(), elasticlunr.stemmer];
    function stem(word) {
        if (!stems.has(word)) stems.set(word, stemmer(word));
        return stems.get(word);
    }
    elasticlunr.stemmer = stem;

    // Each word's terms, from the most exact: `--top-p` has "--top-p", "top_p", and "top" and "p".
    function words(text) {
        const found = text.toLowerCase().match(/(?:--)?[\p{L}\p{N}]+(?:[-_][\p{L}\p{N}]+)*/gu);
        return (found ?? []).map((word) => {
            const parts = word.split(/[-_]+/).filter(Boolean);
            const whole = [word.startsWith("--") && word, parts.length > 1 && parts.join("_")];
            return {
                whole: whole.filter(Boolean),
                parts: parts.filter((part) => elasticlunr.stopWordFilter(part)).map(stem),
            };
        });
    }

    function counts(text) {
        const result = new Map();
        for (const term of words(text).flatMap(({ whole, parts }) => [...whole, ...parts])) {
            result.set(term, (result.get(term) ?? 0) + 1);
        }
        return result;
    }

    // A passage is a section or a row. `ref` is the section to which a match leads.
    function passage(ref, name, text, weight, teaser) {
        const terms = counts(`${name} ${text}`);
        const length = [...terms.values()].reduce((a, b) => a + b, 0);
        return { ref, name: counts(name), terms, length, weight, teaser };
    }

    function prepare(docs) {
        const urls = window.search.doc_urls;
        const sections = Object.entries(docs).map(([ref, doc]) => {
            const isSource = bookSearch.sources.includes(urls[ref].split("#")[0]);
            const weight = isSource ? SOURCE_WEIGHT : EXERCISE.test(doc.title) ? EXERCISE_WEIGHT : 1;
            const body = doc.body.replace(DOWNLOAD_NOTE, "");
            return passage(ref, doc.title, `${doc.breadcrumbs} ${body}`, weight, body);
        });
        const rows = bookSearch.rows.flatMap(({ section, name, text, explainedIn }) => {
            const row = (url, weight) =>
                passage(String(urls.indexOf(url)), name, text, weight, `${name}: ${text}`);
            const own = row(section, explainedIn.length ? SIGNPOST_WEIGHT : 1);
            const linked = explainedIn.map((url, place) => row(url, EXPLAINS_WEIGHT - place / 20));
            return [...linked, own].filter(({ ref }) => ref in docs);
        });
        const spread = new Map(); // term -> the number of sections that have it
        for (const { terms } of sections) {
            for (const term of terms.keys()) spread.set(term, (spread.get(term) ?? 0) + 1);
        }
        const usualLength = sections.reduce((sum, { length }) => sum + length, 0) / sections.length;
        return { sections, rows, spread, usualLength };
    }

    // For each word of the query, the terms that match it and how rare they are.
    function understand(query, { sections, spread }) {
        const known = (term) => spread.has(term);
        const startingWith = (start) => [...spread.keys()].filter((term) => term.startsWith(start));
        const alternatives = words(query).flatMap(({ whole, parts }) => {
            if (whole.some(known)) return [[whole.find(known)]];
            const unfinished = whole.flatMap(startingWith);
            if (unfinished.length) return [unfinished];
            return parts.map((part) => (known(part) ? [part] : startingWith(part)));
        });
        return alternatives
            .filter((terms) => terms.length)
            .map((terms) => {
                const most = Math.max(...terms.map((term) => spread.get(term)));
                return { terms, rarity: Math.log(1 + sections.length / most) };
            });
    }

    // BM25, with a bonus for the name, and scaled down by the share of the query that is missing.
    function score({ name, terms, length, weight }, wanted, usualLength) {
        const size = Math.max(length / usualLength, 0.5); // being short is no merit in a row
        let [sum, matched, all] = [0, 0, 0];
        for (const word of wanted) {
            const count = word.terms.reduce((total, term) => total + (terms.get(term) ?? 0), 0);
            const inText = (2.2 * count) / (count + 0.6 + 0.6 * size);
            const named = word.terms.some((term) => name.has(term));
            const inName = named ? NAME_WEIGHT * Math.min(1, wanted.length / name.size) ** 0.25 : 0;
            sum += word.rarity * (inText + inName);
            matched += count ? word.rarity : 0;
            all += word.rarity;
        }
        return matched && weight * sum * (matched / all);
    }

    let book;
    elasticlunr.Index.prototype.search = function (query) {
        const docs = this.documentStore.docs;
        book ??= prepare(docs);
        const wanted = understand(query, book);
        const results = new Map();
        for (const each of [...book.rows, ...book.sections]) {
            const result = { ref: each.ref, score: score(each, wanted, book.usualLength) };
            if (result.score > (results.get(each.ref)?.score ?? 0)) {
                results.set(each.ref, { ...result, doc: { ...docs[each.ref], body: each.teaser } });
            }
        }
        return [...results.values()].sort((a, b) => b.score - a.score);
    };

    // On a page whose address holds a query, mdBook may have answered before this script came.
    // It never answers the same query twice running, so ask something else in between.
    const box = document.getElementById("mdbook-searchbar");
    if (window.search.index && box.value) {
        for (const query of [`${box.value}?`, box.value]) {
            box.value = query;
            box.dispatchEvent(new KeyboardEvent("keyup"));
        }
    }
})();
