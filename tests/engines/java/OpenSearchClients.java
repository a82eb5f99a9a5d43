import java.util.List;
import java.util.Map;
import org.apache.hc.core5.http.HttpHost;
import org.opensearch.action.search.MultiSearchRequest;
import org.opensearch.action.search.SearchRequest;
import org.opensearch.action.search.SearchResponse;
import org.opensearch.client.RequestOptions;
import org.opensearch.client.RestClient;
import org.opensearch.client.RestHighLevelClient;
import org.opensearch.client.json.jackson.JacksonJsonpMapper;
import org.opensearch.client.opensearch.OpenSearchClient;
import org.opensearch.client.opensearch._types.FieldValue;
import org.opensearch.client.opensearch._types.query_dsl.Query;
import org.opensearch.client.opensearch.core.search.Hit;
import org.opensearch.client.transport.httpclient5.ApacheHttpClient5TransportBuilder;
import org.opensearch.index.query.QueryBuilders;
import org.opensearch.search.SearchHit;
import org.opensearch.search.aggregations.AggregationBuilders;
import org.opensearch.search.aggregations.bucket.terms.Terms;
import org.opensearch.search.builder.SearchSourceBuilder;
import org.opensearch.search.fetch.subphase.highlight.HighlightBuilder;

/** Takes a URL and an index. Each line that it prints is a search's name and what it found. */
public class OpenSearchClients {
    public static void main(String[] arguments) throws Exception {
        highLevelClient(arguments[0], arguments[1]);
        javaClient(arguments[0], arguments[1]);
    }

    static void highLevelClient(String url, String index) throws Exception {
        var options = RequestOptions.DEFAULT;
        var host = org.apache.http.HttpHost.create(url);
        try (var client = new RestHighLevelClient(RestClient.builder(host))) {
            var source = new SearchSourceBuilder()
                .query(QueryBuilders.matchQuery("title", "python data"))
                .highlighter(new HighlightBuilder().field("title"))
                .aggregation(AggregationBuilders.terms("cities").field("city"));
            var request = new SearchRequest(index).source(source);
            var found = client.search(request, options);
            print("high-level page", ids(found));
            Terms cities = found.getAggregations().get("cities");
            print("high-level north", List.of(cities.getBucketByKey("north").getDocCount()));

            var batch = client.msearch(new MultiSearchRequest().add(request), options);
            print("high-level batch", ids(batch.getResponses()[0].getResponse()));

            source.sort("_score").sort("sku");
            source.searchAfter(client.search(request, options).getHits().getAt(9).getSortValues());
            print("high-level cursor", ids(client.search(request, options)));
        }
    }

    static void javaClient(String url, String index) throws Exception {
        var builder = ApacheHttpClient5TransportBuilder.builder(HttpHost.create(url));
        try (var transport = builder.setMapper(new JacksonJsonpMapper()).build()) {
            var client = new OpenSearchClient(transport);
            var words = FieldValue.of("python data");
            var query = Query.of(q -> q.match(m -> m.field("title").query(words)));
            var found = client.search(s -> s.index(index).query(query)
                .highlight(h -> h.fields("title", f -> f))
                .aggregations("cities", a -> a.terms(t -> t.field("city"))), Map.class);
            print("java page", found.hits().hits().stream().map(Hit::id).toList());
            print("java north", found.aggregations().get("cities").sterms().buckets().array()
                .stream().filter(b -> b.key().equals("north")).map(b -> b.docCount()).toList());

            var batch = client.msearch(m -> m.searches(
                s -> s.header(h -> h.index(index)).body(b -> b.query(query))), Map.class);
            var hits = batch.responses().get(0).result().hits().hits();
            print("java batch", hits.stream().map(Hit::id).toList());

            var sorted = new org.opensearch.client.opensearch.core.SearchRequest.Builder()
                .index(index).query(query)
                .sort(s -> s.score(o -> o)).sort(s -> s.field(f -> f.field("sku"))).build();
            var cursor = client.search(sorted, Map.class).hits().hits().get(9).sort();
            var next = client.search(sorted.toBuilder().searchAfter(cursor).build(), Map.class);
            print("java cursor", next.hits().hits().stream().map(Hit::id).toList());
        }
    }

    static List<String> ids(SearchResponse response) {
        return List.of(response.getHits().getHits()).stream().map(SearchHit::getId).toList();
    }

    static void print(String name, List<?> values) {
        System.out.println("found " + name + ": " + values);
    }
}
