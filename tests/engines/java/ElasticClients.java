import co.elastic.clients.elasticsearch.ElasticsearchClient;
import co.elastic.clients.elasticsearch._types.SortOptions;
import co.elastic.clients.elasticsearch._types.aggregations.Aggregation;
import co.elastic.clients.elasticsearch._types.query_dsl.Query;
import co.elastic.clients.elasticsearch.core.search.Hit;
import co.elastic.clients.json.jackson.JacksonJsonpMapper;
import co.elastic.clients.transport.rest_client.RestClientTransport;
import java.util.List;
import java.util.Map;
import org.apache.http.HttpHost;
import org.elasticsearch.client.RestClient;
import org.springframework.data.annotation.Id;
import org.springframework.data.elasticsearch.client.elc.ElasticsearchAggregations;
import org.springframework.data.elasticsearch.client.elc.ElasticsearchTemplate;
import org.springframework.data.elasticsearch.client.elc.NativeQuery;
import org.springframework.data.elasticsearch.core.SearchHit;
import org.springframework.data.elasticsearch.core.SearchHits;
import org.springframework.data.elasticsearch.core.mapping.IndexCoordinates;

/** Takes a URL and an index. Each line that it prints is a search's name and what it found. */
public class ElasticClients {
    public record Job(@Id String id, String title) {}

    static final Query QUERY = Query.of(q -> q.match(m -> m.field("title").query("python data")));
    static final Aggregation CITIES = Aggregation.of(a -> a.terms(t -> t.field("city")));
    static final List<SortOptions> SORT = List.of(
        SortOptions.of(s -> s.score(o -> o)), SortOptions.of(s -> s.field(f -> f.field("sku"))));

    public static void main(String[] arguments) throws Exception {
        var rest = RestClient.builder(HttpHost.create(arguments[0])).build();
        try (var transport = new RestClientTransport(rest, new JacksonJsonpMapper())) {
            var client = new ElasticsearchClient(transport);
            javaClient(client, arguments[1]);
            springData(new ElasticsearchTemplate(client), IndexCoordinates.of(arguments[1]));
        }
    }

    static void javaClient(ElasticsearchClient client, String index) throws Exception {
        var found = client.search(s -> s.index(index).query(QUERY)
            .highlight(h -> h.fields("title", f -> f)).aggregations("cities", CITIES), Map.class);
        print("java page", found.hits().hits().stream().map(Hit::id).toList());
        print("java north", north(found.aggregations().get("cities")));

        var batch = client.msearch(m -> m.searches(
            s -> s.header(h -> h.index(index)).body(b -> b.query(QUERY))), Map.class);
        var hits = batch.responses().get(0).result().hits().hits();
        print("java batch", hits.stream().map(Hit::id).toList());

        var first = client.search(s -> s.index(index).query(QUERY).sort(SORT), Map.class);
        var cursor = first.hits().hits().get(9).sort();
        var next = client.search(
            s -> s.index(index).query(QUERY).sort(SORT).searchAfter(cursor), Map.class);
        print("java cursor", next.hits().hits().stream().map(Hit::id).toList());
    }

    static void springData(ElasticsearchTemplate template, IndexCoordinates index) {
        var query = NativeQuery.builder().withQuery(QUERY).withAggregation("cities", CITIES)
            .withMaxResults(10).build();
        var found = template.search(query, Job.class, index);
        print("spring page", ids(found));
        var cities = ((ElasticsearchAggregations) found.getAggregations()).get("cities");
        print("spring north", north(cities.aggregation().getAggregate()));

        print("spring batch", ids(template.multiSearch(List.of(query), Job.class, index).get(0)));

        var sorted = NativeQuery.builder().withQuery(QUERY).withSort(SORT).withMaxResults(10).build();
        var last = template.search(sorted, Job.class, index).getSearchHit(9);
        sorted.setSearchAfter(last.getSortValues());
        print("spring cursor", ids(template.search(sorted, Job.class, index)));
    }

    static List<Long> north(co.elastic.clients.elasticsearch._types.aggregations.Aggregate cities) {
        return cities.sterms().buckets().array().stream()
            .filter(b -> b.key().stringValue().equals("north")).map(b -> b.docCount()).toList();
    }

    static List<String> ids(SearchHits<Job> hits) {
        return hits.stream().map(SearchHit::getId).toList();
    }

    static void print(String name, List<?> values) {
        System.out.println("found " + name + ": " + values);
    }
}
